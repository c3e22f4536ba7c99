{{- define "gpushim.selector" -}}
app.kubernetes.io/name: gpushim
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "gpushim.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The DaemonSet and the removal Job use the host's network, because restarting the engine interrupts the pod network. */}}
{{- define "gpushim.pod" -}}
serviceAccountName: {{ .Release.Name }}
hostNetwork: true
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
{{- end }}
