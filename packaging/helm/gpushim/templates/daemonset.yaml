{{- if not (has .Values.labels (list "api" "nfd" "none")) }}
{{- fail "labels must be api, nfd or none" }}
{{- end }}
{{- if and .Values.default (eq .Values.engine "k3s") }}
{{- fail "k3s makes only the runtimes that it knows its default; set default to false" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {{- include "gpushim.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpushim.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ toToml .Values.config | sha256sum }}
    spec:
      {{- include "gpushim.pod" . | nindent 6 }}
      hostPID: true
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      terminationGracePeriodSeconds: 120
      containers:
        - name: agent
          {{- include "gpushim.image" . | nindent 10 }}
          command: [node-agent, run]
          securityContext: {privileged: true}
          resources: {{ toJson .Values.resources }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: DAEMONSET, value: {{ .Release.Name | quote }}}
            - {name: NAME, value: {{ .Values.name | quote }}}
            - {name: DEFAULT, value: {{ .Values.default | quote }}}
            - {name: ENGINE, value: {{ .Values.engine | quote }}}
            - {name: ENGINE_CONFIG, value: {{ .Values.engineConfig | quote }}}
            - {name: RESTART, value: {{ .Values.restartCommand | quote }}}
            - {name: BIN_DIR, value: {{ .Values.binDir | quote }}}
            - {name: LABELS, value: {{ .Values.labels | quote }}}
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 2
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
