{{- $gpu := .Values.ray.gpu }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "distrec.fullname" . }}-config
  labels: {{- include "distrec.labels" (list . "config") | nindent 4 }}
data:
{{- range $key, $model := .Values.models }}
{{- $modelUri := include "distrec.modelUri" (list $ $key) }}
{{- $config := dict "out" (printf "%s/runs/{time}" $modelUri) "monitoring" (dict "host" "0.0.0.0" "port" 9108) }}
{{- $_ := set $config "data" (pick $model "events" "items") }}
{{- $_ := set $config "registry" (dict "uri" (printf "%s/registry" $modelUri)) }}
{{- if $model.lists }}{{ $_ := set $config.registry "lists" (printf "%s/lists" $modelUri) }}{{ end }}
{{- /* Before any GPU pod is running, device=auto would select the CPU. */}}
{{- if $gpu.maxReplicas }}{{ $_ := merge $config (dict "device" "cuda" "workers" (mul $gpu.maxReplicas $gpu.gpus)) }}{{ end }}
  {{ $key }}.yaml: {{ mergeOverwrite $config (deepCopy ($model.config | default dict)) | toYaml | quote }}
{{- end }}
