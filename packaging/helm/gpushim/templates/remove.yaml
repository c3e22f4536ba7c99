# Deletes the DaemonSet while its pods still have the right to see that, and to take their labels off.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-remove
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    spec:
      {{- include "gpushim.pod" . | nindent 6 }}
      restartPolicy: OnFailure
      # Not every taint, or it could be placed on a node that is dead.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: amd.com/gpu, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      containers:
        - name: remove
          {{- include "gpushim.image" . | nindent 10 }}
          command: [node-agent, remove]
          env:
            - {name: DAEMONSET, value: {{ .Release.Name | quote }}}
