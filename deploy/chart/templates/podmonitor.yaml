{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hotdesk.name" . }}
  labels:
    {{- include "hotdesk.labels" (list .) | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "hotdesk.selector" (list .) | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      {{- with .Values.apiKeySecret }}
      authorization: {credentials: {name: {{ quote . }}, key: metrics}}
      {{- end }}
{{- end }}
