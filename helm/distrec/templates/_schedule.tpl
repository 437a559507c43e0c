{{/* Arguments: a model's key and its schedule. Fails the render if Kubernetes would reject the schedule. */}}
{{- define "distrec.validateSchedule" -}}
{{- $schedule := index . 1 -}}
{{- $errorMessage := printf "models.%s.schedule: %q is not five cron fields, such as \"0 3 * * *\"" (index . 0) $schedule -}}
{{- if not (regexMatch "^@(hourly|daily|midnight|weekly|monthly)$" $schedule) -}}
  {{- $fields := regexSplit " +" (trim $schedule) -1 -}}
  {{- if ne (len $fields) 5 }}{{ fail $errorMessage }}{{ end -}}
  {{- $patterns := list "[0-5]?[0-9]" "[01]?[0-9]|2[0-3]" "0?[1-9]|[12][0-9]|3[01]" "0?[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec" "[0-6]|sun|mon|tue|wed|thu|fri|sat" -}}
  {{- range $index, $pattern := $patterns -}}
    {{- range splitList "," (index $fields $index) -}}
      {{- if not (regexMatch (printf "(?i)^([*?]|(%s)(-(%s))?)(/[1-9][0-9]*)?$" $pattern $pattern) .) }}{{ fail $errorMessage }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
