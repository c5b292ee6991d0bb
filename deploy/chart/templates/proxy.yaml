{{- $name := include "hotdesk.name" . }}
{{- $proxy := .Values.proxy }}
{{- $grace := include "hotdesk.graceSeconds" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "hotdesk.labels" (list . "proxy") | nindent 4 }}
spec:
  replicas: {{ $proxy.count }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "hotdesk.selector" (list . "proxy") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hotdesk.labels" (list . "proxy") | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8405"
    spec:
      terminationGracePeriodSeconds: {{ $grace }}
      {{- include "hotdesk.pod" (list . $proxy) | nindent 6 }}
        - {name: config, emptyDir: {}}
        {{- with $proxy.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            # HAProxy looks for the key beside the certificate, under this name.
            items: [{key: tls.crt, path: site.pem}, {key: tls.key, path: site.pem.key}]
        {{- end }}
      initContainers:
        - name: config
          {{- include "hotdesk.appContainer" . | nindent 10 }}
            - {name: config, mountPath: /config}
          command:
            - sh
            - -c
            # The import needs the packages that a node would install.
            - HOTDESK_INSTALL="${HOTDESK_INSTALL-1}" exec hotdesk balancer "$@" > /config/haproxy.cfg
            - sh
          args:
            {{- include "hotdesk.target" . | nindent 12 }}
            - --listen=0.0.0.0:8080
            - --metrics=0.0.0.0:8405
            - {{ printf "--nodes=%s-node.%s.svc.%s:8000:8001" $name .Release.Namespace .Values.clusterDomain | quote }}
            # Old nodes keep their addresses while they drain.
            - --max-nodes={{ mul 2 (max 16 .Values.nodes.count .Values.autoscaling.maxNodes) }}
            {{- if $proxy.tlsSecret }}
            - --certificate=/tls/site.pem
            {{- end }}
      containers:
        - name: haproxy
          {{- include "hotdesk.container" . | nindent 10 }}
          command: [haproxy, -db, -f, /config/haproxy.cfg]
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            {{- if $proxy.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 8405}
          resources: {{ toJson $proxy.resources }}
          # Ready once it has found a node, which a new proxy takes a moment to do.
          startupProbe:
            httpGet: {path: /-/healthz, port: http, scheme: {{ $proxy.tlsSecret | empty | ternary "HTTP" "HTTPS" }}}
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.nodes.startSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          # SIGTERM would cut every request. Once the Service has stopped sending more, SIGUSR1 has
          # HAProxy finish them and exit, which ends this hook too.
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, "sleep 5; kill -USR1 1; sleep {{ $grace }}"]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "hotdesk.labels" (list . "proxy") | nindent 4 }}
spec:
  type: {{ $proxy.serviceType }}
  selector: {{- include "hotdesk.selector" (list . "proxy") | nindent 4 }}
  ports:
    - name: {{ $proxy.tlsSecret | empty | ternary "http" "https" }}
      port: {{ $proxy.port }}
      targetPort: http
{{- if gt (int $proxy.count) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "hotdesk.labels" (list . "proxy") | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "hotdesk.selector" (list . "proxy") | nindent 6 }}
{{- end }}
