{{/*
A host's ranks are in one container: NCCL must see each rank's GPU from every other, and a lost group must restart at
once and together. Their supervisor finds frozen ranks, so they need no probe.
*/}}
{{- define "lockstep.workers" }}
{{- with .Values }}
{{- $env := list (dict "name" "HF_HUB_OFFLINE" "value" "1") }}
{{- $resources := include "lockstep.resources" .workers | fromJson }}
{{- if .workers.gpus }}
{{- $resources = merge (dict "limits" (dict .workers.gpuResource .workers.gpus)) $resources }}
{{- else }}
{{- $env = append $env (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
{{- end }}
{{- /* NCCL's other way to share memory needs CAP_SYS_NICE, which no container here has. */}}
{{- if and .workers.gpus (or (gt (int .workers.gpus) 1) .leaderWorkerSet.enabled) }}
{{- $env = append $env (dict "name" "NCCL_CUMEM_HOST_ENABLE" "value" "0") }}
{{- end }}
- name: workers
  {{- include "lockstep.container" (dict "root" $ "env" $env) | nindent 2 }}
  args:
    - serve
    - --part=workers
    {{- include "lockstep.flags" $ | nindent 4 }}
    {{- if .leaderWorkerSet.enabled }}
    {{- /* A host without a router keeps its ranks for this long after SIGTERM. */}}
    - --drain-seconds={{ int .drain.seconds }}
    {{- end }}
  resources: {{ toJson $resources }}
  volumeMounts:
    {{- include "lockstep.mounts" $ | nindent 4 }}
    {{- if .spool.enabled }}
    - {name: spool, mountPath: /spool, readOnly: true}
    {{- end }}
    - {name: shared-memory, mountPath: /dev/shm}
{{- end }}
{{- end }}
