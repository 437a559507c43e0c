{{- with .Values.trainOnce }}
---
{{ include "distrec.rayJob" (list $ . "train" (printf "python %s" (include "distrec.jobScript" (list $ "trainOnce")))) }}
{{- end }}
{{- with .Values.standingCluster }}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "distrec.fullname" $ }}-ray
  labels: {{- include "distrec.labels" (list $ "ray" .) | nindent 4 }}
  annotations:
    distrec/submit: ray job submit -- python {{ include "distrec.jobScript" (list $ "standingCluster") }}
spec: {{- include "distrec.rayCluster" (list $ .) | nindent 2 }}
{{- end }}
