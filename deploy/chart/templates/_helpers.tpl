{{/* Helm allows a release 53 characters, which leaves room for a suffix. A Service has no dots. */}}
{{- define "hotdesk.name" -}}
{{ .Release.Name | replace "." "-" }}
{{- end }}

{{/* Takes the root and the component. With no component, it selects both. */}}
{{- define "hotdesk.selector" -}}
app.kubernetes.io/name: hotdesk
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with rest . }}
app.kubernetes.io/component: {{ first . }}
{{- end }}
{{- end }}

{{- define "hotdesk.labels" -}}
{{ include "hotdesk.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* `default` would take a drainSeconds of 0 for none. */}}
{{- define "hotdesk.graceSeconds" -}}
{{- $drain := .Values.nodes.drainSeconds -}}
{{ add 15 (kindIs "invalid" $drain | ternary 30 $drain) }}
{{- end }}

{{- define "hotdesk.image" -}}
{{ required "Set image to one made from deploy/Dockerfile, with your apps in it" .Values.image | quote }}
{{- end }}

{{/* The nodes and the proxy must read the same apps. */}}
{{- define "hotdesk.target" -}}
- {{ .Values.target | quote }}
{{- range .Values.args }}
- {{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
{{- end }}

{{/* Takes the root, and `nodes` or `proxy` from the values. */}}
{{- define "hotdesk.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
affinity: {{ toJson (last .).affinity }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: home, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory}}
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "hotdesk.container" -}}
image: {{ include "hotdesk.image" . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* For a container that imports the apps. */}}
{{- define "hotdesk.appContainer" -}}
{{ include "hotdesk.container" . }}
env: {{ toJson .Values.env }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: home, mountPath: /home/hotdesk}
  - {name: shm, mountPath: /dev/shm}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "hotdesk.scaling" -}}
scaleTargetRef:
  apiVersion: apps/v1
  kind: Deployment
  name: {{ include "hotdesk.name" . }}-node
{{- end }}

{{/* An empty queue asks for no nodes at all, so they must go one at a time. */}}
{{- define "hotdesk.behavior" -}}
behavior:
  scaleUp:
    stabilizationWindowSeconds: 30
    policies: [{type: Percent, value: 100, periodSeconds: 60}]
  scaleDown:
    stabilizationWindowSeconds: {{ .shrinkSeconds }}
    policies: [{type: Pods, value: 1, periodSeconds: {{ .shrinkSeconds }}}]
{{- end }}
