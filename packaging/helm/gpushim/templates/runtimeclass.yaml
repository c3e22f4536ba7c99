apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ .Values.name | quote }}
handler: {{ .Values.name | quote }}
