{{/* A pod's template. Takes `root`, and `hasRouter`, which is false for a group's hosts after the first. */}}
{{- define "lockstep.pod" -}}
{{- $root := .root }}
{{- $hasRouter := .hasRouter }}
{{- $labels := include "lockstep.labels" $root | fromYaml }}
{{- /* Under another name, so that whatever selects replicas finds only pods that answer. */}}
{{- if not $hasRouter }}
{{- $_ := set $labels "app.kubernetes.io/name" "lockstep-workers" }}
{{- end }}
{{- $usual := dict "kubectl.kubernetes.io/default-container" (ternary "router" "workers" $hasRouter) }}
{{- with $root.Values -}}
metadata:
  labels: {{ merge $labels .pod.labels | toJson }}
  annotations: {{ merge (dict) .pod.annotations $usual | toJson }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add .drain.delaySeconds .drain.seconds 10 }}
  {{- range $name, $value := omit .pod "labels" "annotations" }}
  {{- if $value }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- with .image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with include "lockstep.downloads" $root }}
  initContainers:
    {{- trim . | nindent 4 }}
  {{- end }}
  containers:
    {{- if $hasRouter }}
    {{- include "lockstep.router" $root | trim | nindent 4 }}
    {{- end }}
    {{- include "lockstep.workers" $root | trim | nindent 4 }}
    {{- if not $hasRouter }}
      {{- include "lockstep.drainDelay" $root | nindent 6 }}
    {{- end }}
  volumes:
    - {name: link, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ quote .workers.sharedMemory }}}}
    - {{ merge (dict "name" "models") (.model.volume | default (dict "emptyDir" (dict))) | toJson }}
    {{- if .spool.enabled }}
    - {name: spool, emptyDir: {sizeLimit: {{ int .spool.sizeMiB }}Mi}}
    {{- end }}
    {{- with .newWeights.volume }}
    - {{ merge (dict "name" "weights") . | toJson }}
    {{- end }}
    {{- if .leaderWorkerSet.enabled }}
    - {name: link-key, secret: {secretName: {{ quote .leaderWorkerSet.linkKeySecret }}, defaultMode: 0440}}
    {{- end }}
    {{- if $hasRouter }}
    {{- range $name, $source := include "lockstep.routerFiles" $root | fromYaml }}
    - {{ merge (dict "name" $name) $source | toJson }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
