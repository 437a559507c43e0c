{{- range $component, $identity := dict "training" .Values.storage.trainingIdentity "serving" .Values.storage.servingIdentity }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "distrec.fullname" $ }}-{{ $component }}
  labels: {{- include "distrec.labels" (list $ $component) | nindent 4 }}
  annotations: {{ toJson $identity }}
automountServiceAccountToken: false
{{- end }}
{{- if not .Values.server.existingSecret }}
{{- $name := include "distrec.tokenSecretName" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "distrec.labels" (list . "server") | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 40 | b64enc) }}
{{- end }}
