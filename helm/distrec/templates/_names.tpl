{{/* At most 22 characters, starting with a letter: with a model's key and "-retrain", KubeRay's limit for a RayJob is 47. */}}
{{- define "distrec.fullname" -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,21}$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ regexReplaceAll "^[0-9]" (.Release.Name | replace "." "-") "r$0" | trunc 15 }}-{{ sha256sum .Release.Name | trunc 6 }}
{{- end -}}
{{- end }}

{{/* Arguments: the root context, a component and optionally a model's key. KubeRay overwrites app.kubernetes.io/name on its pods. */}}
{{- define "distrec.labels" -}}
app.kubernetes.io/part-of: distrec
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- range slice . 2 }}
distrec/model: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Arguments: the root context and a model's key. */}}
{{- define "distrec.modelUri" -}}
{{ (index . 0).Values.storage.uri | trimSuffix "/" }}/{{ index . 1 }}
{{- end }}

{{- define "distrec.tokenSecretName" -}}
{{ .Values.server.existingSecret | default (printf "%s-token" (include "distrec.fullname" .)) }}
{{- end }}

{{/* Arguments: the root context and the name of a value that holds a model's key. Returns that model's job script. */}}
{{- define "distrec.jobScript" -}}
{{- $key := get (index . 0).Values (index . 1) -}}
{{- $model := get (index . 0).Values.models $key | required (printf "%s: no model has the key %q" (index . 1) $key) -}}
jobs/train_{{ $model.model }}.py
{{- end }}
