{{- $server := .Values.server }}
{{- range $key, $model := .Values.models }}
{{- $name := printf "%s-%s" (include "distrec.fullname" $) $key }}
{{- $labels := include "distrec.labels" (list $ "server" $key) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "distrec.podDefaults" $ | nindent 6 }}
      {{- include "distrec.podScheduling" $server | nindent 6 }}
      serviceAccountName: {{ include "distrec.fullname" $ }}-serving
      {{- /* The drain period, the server's 20 s timeout for requests in progress, and a margin. */}}
      terminationGracePeriodSeconds: {{ add $server.drainSeconds 25 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: server
          {{- include "distrec.containerDefaults" (list $ "serving") | nindent 10 }}
          {{- $arguments := list "serve" (printf "%s/registry" (include "distrec.modelUri" (list $ $key))) "--host=0.0.0.0" "--port=8000" "--wait" (printf "--drain=%d" (int $server.drainSeconds)) }}
          {{- with $model.available }}{{ $arguments = append $arguments (printf "--available=%s" .) }}{{ end }}
          command: [distrec]
          {{- /* Kubernetes would expand $(NAME) from the environment. */}}
          args: {{ toJson $arguments | replace "$" "$$" }}
          env:
            {{- /* PyTorch would start a thread for each core of the node. */}}
            - {name: OMP_NUM_THREADS, value: "2"}
            {{- include "distrec.tokenEnv" $ | nindent 12 }}
            {{- include "distrec.storageEnv" $ | nindent 12 }}
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {{ toJson $server.resources }}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-server}
  minReplicas: {{ $server.minReplicas }}
  maxReplicas: {{ $server.maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ $server.targetCPUPercent }}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  {{- /* Servers that wait for the first model must not block a node drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- with $model.ingress }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $server.ingress.annotations }}
spec:
  {{- with $server.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /v1, pathType: Prefix, backend: {service: {name: {{ $name }}-server, port: {name: http}}}}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels: {{- include "distrec.labels" (list $ "test" $key) | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "distrec.podDefaults" $ | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: smoke-test
      {{- include "distrec.containerDefaults" (list $ "serving") | nindent 6 }}
      {{- include "distrec.auxiliaryResources" . | nindent 6 }}
      command: [python, -c, {{ $.Files.Get "files/smoke_test.py" | quote }}, "http://{{ $name }}-server:8000"]
      env: {{- include "distrec.tokenEnv" $ | nindent 8 }}
{{- end }}
