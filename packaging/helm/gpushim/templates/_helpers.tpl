{{- define "gpushim.selector" -}}
app.kubernetes.io/name: gpushim
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "gpushim.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Neither pod can count on the pod network, which the engine's restart interrupts. */}}
{{- define "gpushim.pod" -}}
serviceAccountName: {{ .Release.Name }}
hostNetwork: true
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
{{- end }}
