{{- define "distrec.podDefaults" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
{{- end }}

{{- define "distrec.containerSecurityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Arguments: the root context and the image's key. */}}
{{- define "distrec.containerDefaults" -}}
image: {{ get (index . 0).Values.images (index . 1) | quote }}
imagePullPolicy: {{ (index . 0).Values.images.pullPolicy }}
securityContext: {{- include "distrec.containerSecurityContext" . | nindent 2 }}
{{- end }}

{{- define "distrec.podScheduling" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- end }}

{{- define "distrec.auxiliaryResources" -}}
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}
{{- end }}

{{- define "distrec.storageEnv" -}}
{{- /* botocore does not read AWS_REGION. */ -}}
- {name: AWS_DEFAULT_REGION, value: {{ .Values.storage.region | quote }}}
{{- with .Values.storage.endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
{{- end }}
{{- with .Values.storage.existingSecret }}
{{- range $key := list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ $key }}
  valueFrom: {secretKeyRef: {name: {{ $.Values.storage.existingSecret | quote }}, key: {{ $key }}}}
{{- end }}
{{- end }}
{{- end }}

{{- define "distrec.tokenEnv" -}}
- name: DISTREC_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "distrec.tokenSecretName" . | quote }}, key: token}}
{{- end }}
