{{/* Arguments: the root context, a model's key, the group's values and additional container fields. */}}
{{- define "distrec.rayPod" -}}
{{- $root := index . 0 -}}{{- $key := index . 1 -}}{{- $group := index . 2 -}}{{- $containerFields := index . 3 -}}
metadata:
  labels: {{- include "distrec.labels" (list $root "ray" $key) | nindent 4 }}
spec:
  {{- include "distrec.podDefaults" $root | nindent 2 }}
  {{- include "distrec.podScheduling" $group | nindent 2 }}
  serviceAccountName: {{ include "distrec.fullname" $root }}-training
  {{- /* Only the head's autoscaler calls Kubernetes, with the permissions that KubeRay grants it. */}}
  automountServiceAccountToken: {{ hasKey $containerFields "ports" }}
  containers:
    - name: ray
      {{- include "distrec.containerDefaults" (list $root "training") | nindent 6 }}
      {{- toYaml $containerFields | nindent 6 }}
      env:
        - {name: DISTREC_CONFIG, value: /etc/distrec/{{ $key }}.yaml}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
        - {name: RAY_idle_worker_killing_time_threshold_ms, value: "600000"}
        {{- include "distrec.storageEnv" $root | nindent 8 }}
      volumeMounts:
        - {name: config, mountPath: /etc/distrec, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        - {name: shared-memory, mountPath: /dev/shm}
  volumes:
    - {name: config, configMap: {name: {{ include "distrec.fullname" $root }}-config}}
    - {name: tmp, emptyDir: {}}
    {{- /* If Ray's object store, 30% of the pod's memory, does not fit here, Ray puts it on the disk. */}}
    - {name: shared-memory, emptyDir: {medium: Memory{{ with $group.sharedMemory }}, sizeLimit: {{ . }}{{ end }} }}
{{- end }}

{{/* Arguments: the root context and a model's key. */}}
{{- define "distrec.rayCluster" -}}
{{- $root := index . 0 -}}{{- $key := index . 1 -}}{{- $ray := $root.Values.ray -}}
rayVersion: {{ $ray.version | quote }}
authOptions: {mode: token}
enableInTreeAutoscaling: true
autoscalerOptions:
  {{- /* Longer than the gap between two stages, or GPU pods would be deleted and recreated within a run. */}}
  idleTimeoutSeconds: 600
  securityContext: {{- include "distrec.containerSecurityContext" . | nindent 4 }}
  volumeMounts: [{name: tmp, mountPath: /tmp}]
headGroupSpec:
  rayStartParams: {num-cpus: "0"}
  {{- $ports := list (dict "name" "gcs-server" "containerPort" 6379) (dict "name" "dashboard" "containerPort" 8265) (dict "name" "distrec" "containerPort" 9108) }}
  template: {{- include "distrec.rayPod" (list $root $key $ray.head (dict "resources" $ray.head.resources "ports" $ports)) | nindent 4 }}
workerGroupSpecs:
{{- range $name, $group := pick $ray "data" "gpu" }}
{{- if $group.maxReplicas }}
{{- if gt (int $group.minReplicas) (int $group.maxReplicas) }}{{ fail (printf "ray.%s: minReplicas is above maxReplicas" $name) }}{{ end }}
{{- $quantities := dict "cpu" $group.cpus "memory" $group.memory }}
{{- with $group.gpus }}{{ $_ := set $quantities "nvidia.com/gpu" . }}{{ end }}
  - groupName: {{ $name }}
    replicas: {{ $group.minReplicas }}
    minReplicas: {{ $group.minReplicas }}
    maxReplicas: {{ $group.maxReplicas }}
    rayStartParams: {}
    template: {{- include "distrec.rayPod" (list $root $key $group (dict "resources" (dict "requests" $quantities "limits" $quantities))) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Arguments: the root context, a model's key, the job's name suffix and its entrypoint, which must not contain free-form values. */}}
{{- define "distrec.rayJob" -}}
{{- $root := index . 0 -}}{{- $key := index . 1 -}}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "distrec.fullname" $root }}-{{ $key }}-{{ index . 2 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "distrec.labels" (list $root "ray" $key) | nindent 4 }}
spec:
  entrypoint: {{ index . 3 }}
  activeDeadlineSeconds: {{ int $root.Values.retrain.deadlineSeconds }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: {{ int $root.Values.retrain.keepClusterSeconds }}
  submitterPodTemplate:
    metadata:
      labels: {{- include "distrec.labels" (list $root "ray" $key) | nindent 8 }}
    spec:
      {{- include "distrec.podDefaults" $root | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: submitter
          {{- include "distrec.containerDefaults" (list $root "training") | nindent 10 }}
          {{- include "distrec.auxiliaryResources" . | nindent 10 }}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
  rayClusterSpec: {{- include "distrec.rayCluster" (list $root $key) | nindent 4 }}
{{- end }}
