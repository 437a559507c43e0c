{{- /* A CronJob creates the RayJob and waits for it, as only a CronJob can forbid overlap. */}}
{{- range $key, $model := .Values.models }}
{{- if $model.schedule }}
{{- include "distrec.validateSchedule" (list $key $model.schedule) }}
{{- $name := printf "%s-%s-retrain" (include "distrec.fullname" $) $key }}
{{- $labels := include "distrec.labels" (list $ "schedule" $key) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  rayjob.yaml: | {{- include "distrec.rayJob" (list $ $key "retrain" (printf "python jobs/retrain.py %s" $model.model)) | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create]}
  - {apiGroups: [ray.io], resources: [rayjobs], resourceNames: [{{ $name }}], verbs: [get, list, watch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}]
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: {{ $model.schedule | quote }}
  timeZone: {{ $.Values.retrain.timeZone | quote }}
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 1
  jobTemplate:
    spec:
      activeDeadlineSeconds: {{ int $.Values.retrain.deadlineSeconds }}
      backoffLimit: {{ $.Values.retrain.retries }}
      {{- /* A failed Job keeps its alert firing until it is deleted. */}}
      ttlSecondsAfterFinished: 86400
      template:
        metadata:
          labels: {{- $labels | nindent 12 }}
        spec:
          {{- include "distrec.podDefaults" $ | nindent 10 }}
          serviceAccountName: {{ $name }}
          restartPolicy: Never
          {{- $job := printf "rayjob/%s" $name }}
          {{- $steps := list
            (list "clear" "delete" $job "--ignore-not-found")
            (list "start" "create" "--validate=strict" "--filename=/etc/distrec/rayjob.yaml")
            (list "wait" "wait" $job "--for=jsonpath={.status.endTime}" (printf "--timeout=%ds" (int $.Values.retrain.deadlineSeconds)))
            (list "succeeded" "wait" $job "--for=jsonpath={.status.jobStatus}=SUCCEEDED" "--timeout=2s") }}
          {{- range $field, $containerSteps := dict "initContainers" (initial $steps) "containers" (list (last $steps)) }}
          {{ $field }}:
            {{- range $containerSteps }}
            - name: {{ first . }}
              {{- include "distrec.containerDefaults" (list $ "kubectl") | nindent 14 }}
              {{- include "distrec.auxiliaryResources" . | nindent 14 }}
              command: [kubectl]
              args: {{ append (rest .) (printf "--namespace=%s" $.Release.Namespace) | toJson }}
              env: [{name: HOME, value: /tmp}]
              volumeMounts:
                - {name: job, mountPath: /etc/distrec, readOnly: true}
                - {name: tmp, mountPath: /tmp}
            {{- end }}
          {{- end }}
          volumes:
            - {name: job, configMap: {name: {{ $name }}}}
            - {name: tmp, emptyDir: {}}
{{- end }}
{{- end }}
