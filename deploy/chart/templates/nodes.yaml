{{- $name := printf "%s-node" (include "hotdesk.name" .) }}
{{- $nodes := deepCopy .Values.nodes }}
{{- $resources := deepCopy $nodes.resources }}
{{- if $nodes.gpus }}
{{- $gpus := dict $nodes.gpuResource $nodes.gpus }}
{{- $resources = merge $resources (dict "requests" $gpus "limits" $gpus) }}
{{- $toleration := dict "key" $nodes.gpuResource "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $nodes "tolerations" (append ($nodes.tolerations | default list) $toleration) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "hotdesk.labels" (list . "node") | nindent 4 }}
spec:
  {{- if eq .Values.autoscaling.engine "none" }}
  replicas: {{ $nodes.count }}
  {{- end }}
  # The proxy finds a new node through DNS, whose answers may be cached for 30 s.
  minReadySeconds: 35
  progressDeadlineSeconds: {{ add $nodes.startSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $nodes.rollingUpdate }}
  selector:
    matchLabels: {{- include "hotdesk.selector" (list . "node") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hotdesk.labels" (list . "node") | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8265"
    spec:
      # The notice to the proxy, the drain, and the replicas' own shutdown code.
      terminationGracePeriodSeconds: {{ include "hotdesk.graceSeconds" . }}
      {{- with $nodes.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- include "hotdesk.pod" (list . $nodes) | nindent 6 }}
        {{- with .Values.apiKeySecret }}
        - {name: api-keys, secret: {secretName: {{ quote . }}, items: [{key: keys, path: keys}]}}
        {{- end }}
      containers:
        - name: hotdesk
          {{- include "hotdesk.appContainer" . | nindent 10 }}
            {{- if .Values.apiKeySecret }}
            - {name: api-keys, mountPath: /api-keys, readOnly: true}
            {{- end }}
          command: [hotdesk, run]
          args:
            {{- include "hotdesk.target" . | nindent 12 }}
            - --host=0.0.0.0
            - --port=8000
            - --agent-port=8001
            - --admin-host=0.0.0.0
            - --admin-port=8265
            {{- if not (kindIs "invalid" $nodes.drainSeconds) }}
            - --drain-timeout={{ $nodes.drainSeconds }}
            {{- end }}
            {{- if .Values.apiKeySecret }}
            - --api-key-file=/api-keys/keys
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: agent, containerPort: 8001}
            - {name: metrics, containerPort: 8265}
          resources: {{ toJson $resources }}
          startupProbe:
            httpGet: {path: /-/healthz, port: http}
            periodSeconds: 2
            failureThreshold: {{ div (add1 $nodes.startSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /-/healthz, port: http}
            periodSeconds: 5
          # Only whether the core answers: it replaces failed replicas itself.
          livenessProbe:
            httpGet: {path: /-/healthz, port: metrics}
            timeoutSeconds: 5
---
# One address for each node. The proxy asks the nodes themselves which are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "hotdesk.labels" (list . "node") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "hotdesk.selector" (list . "node") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
    - {name: agent, port: 8001}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "hotdesk.labels" (list . "node") | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $nodes.maxDisrupted }}
  selector:
    matchLabels: {{- include "hotdesk.selector" (list . "node") | nindent 6 }}
