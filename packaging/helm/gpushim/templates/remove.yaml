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
      containers:
        - name: remove
          {{- include "gpushim.image" . | nindent 10 }}
          command: [node-agent, remove]
          env:
            - {name: DAEMONSET, value: {{ .Release.Name | quote }}}
