{{- if .Values.monitoring.enabled }}
{{- $name := include "distrec.fullname" . }}
{{- $labels := merge (include "distrec.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels | toJson }}
{{- /* Pods rather than a Service, so that a server with no model yet still reports why. */}}
{{- range $component, $port := dict "server" "http" "ray" "distrec" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{- include "distrec.labels" (list $ $component) | nindent 6 }}
  podMetricsEndpoints:
    - port: {{ $port }}
      interval: 15s
      {{- if eq $component "server" }}
      authorization: {credentials: {name: {{ include "distrec.tokenSecretName" $ | quote }}, key: token}}
      {{- end }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_distrec_model], targetLabel: model}
        - {targetLabel: job, replacement: {{ $name }}-{{ $component }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
{{- $rules := .Files.Get "files/alerts.yaml" | replace "=~\"distrec-" (printf "=~\"%s-" $name) }}
spec: {{ $rules | replace "namespace=~\".*\"" (printf "namespace=%q" .Release.Namespace) | fromYaml | toJson }}
{{- end }}
