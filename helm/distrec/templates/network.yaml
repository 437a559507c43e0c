{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $monitoring := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .monitoringNamespace)) | toJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "distrec.fullname" $ }}-ray
  labels: {{- include "distrec.labels" (list $ "ray") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "distrec.labels" (list $ "ray") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "distrec.labels" (list $ "ray") | nindent 14 }}
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote .operatorNamespace }}}}}]
      ports: [{port: 8265}]
    - from: [{{ $monitoring }}]
      ports: [{port: 9108}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "distrec.fullname" $ }}-server
  labels: {{- include "distrec.labels" (list $ "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "distrec.labels" (list $ "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - {{ $monitoring }}
        {{- range .clientNamespaces }}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}}
        {{- end }}
      ports: [{port: 8000}]
{{- end }}
{{- end }}
