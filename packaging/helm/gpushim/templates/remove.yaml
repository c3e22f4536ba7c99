# Deletes the DaemonSet before Helm deletes the RBAC rules. The DaemonSet's pods need those rules to
# see that the DaemonSet is being deleted, and to remove their labels from the nodes.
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
      # If this Job tolerated every taint, it could be scheduled on a node that is down.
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
