{{/* Rules that span several values. values.schema.json has those on single ones. */}}
{{- define "lockstep.checks" }}
{{- with .Values }}
{{- if and .tls.clientCaSecret (not (and .tls.secret .tls.probeSecret)) }}
{{- fail "tls.clientCaSecret: needs tls.secret and tls.probeSecret" }}
{{- end }}
{{- if and .tls.probeSecret (not .tls.clientCaSecret) }}
{{- fail "tls.probeSecret: needs tls.clientCaSecret" }}
{{- end }}
{{- if and (not .model.volume) (or (not .model.download) (hasPrefix "/" .model.name) (hasPrefix "/" .model.draft)) }}
{{- fail "model.volume: required for a model that is not downloaded" }}
{{- end }}
{{- range $name, $path := .adapters }}
{{- if and (hasPrefix "/" $path) (not $.Values.model.volume) }}
{{- fail (printf "model.volume: required for the folder of adapters.%s" $name) }}
{{- end }}
{{- end }}
{{- if and .workers.gpus (hasKey .flags "tensor-parallel") }}
{{- fail "flags.tensor-parallel: workers.gpus sets it" }}
{{- end }}
{{- if and (or .newWeights.volume .spool.enabled) .apiKeysSecret (not .newWeights.adminKeysSecret) }}
{{- fail "newWeights.adminKeysSecret: required with apiKeysSecret" }}
{{- end }}
{{- if and .newWeights.adminKeysSecret (not (or .newWeights.volume .spool.enabled)) }}
{{- fail "newWeights.adminKeysSecret: needs newWeights.volume or spool.enabled" }}
{{- end }}
{{- if and .service.headless (ne .service.type "ClusterIP") }}
{{- fail "service.headless: needs service.type ClusterIP" }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas: is above maxReplicas" }}
{{- end }}
{{- if and .autoscaling.enabled .autoscaling.keda.prometheusUrl (not (or .serviceMonitor.enabled .autoscaling.keda.labels)) }}
{{- fail "autoscaling.keda.labels: required without serviceMonitor.enabled" }}
{{- end }}
{{- range $name, $part := pick . "router" "workers" }}
{{- if and $part.memoryMiB (dig "limits" "memory" "" ($part.resources | default dict)) }}
{{- fail (printf "%s.memoryMiB: cannot be given with %s.resources.limits.memory" $name $name) }}
{{- end }}
{{- end }}
{{- if and (or .callers.default .callers.named) .callers.configMap }}
{{- fail "callers.configMap: cannot be given with callers.default or callers.named" }}
{{- end }}
{{- if and .kvEvents.enabled (get .flags "no-prefix-cache") }}
{{- fail "kvEvents.enabled: cannot be given with flags.no-prefix-cache" }}
{{- end }}
{{- if and .inferencePool.enabled (not .inferencePool.endpointPicker.service) }}
{{- fail "inferencePool.endpointPicker.service: required" }}
{{- end }}
{{- if and .inferencePool.route.parentRefs (not .inferencePool.enabled) }}
{{- fail "inferencePool.route: needs inferencePool.enabled" }}
{{- end }}
{{- if .leaderWorkerSet.enabled }}
{{- include "lockstep.checkGroup" . }}
{{- end }}
{{- include "lockstep.checkFlags" . }}
{{- include "lockstep.checkPorts" . }}
{{- end }}
{{- end }}

{{/* These take the values. */}}
{{- define "lockstep.checkGroup" }}
{{- $hosts := int .leaderWorkerSet.hosts }}
{{- if not .leaderWorkerSet.linkKeySecret }}
{{- fail "leaderWorkerSet.linkKeySecret: required" }}
{{- end }}
{{- if gt (mul .workers.gpus $hosts) 16 }}
{{- fail "leaderWorkerSet.hosts: times workers.gpus is over the 16 ranks that a group may have" }}
{{- end }}
{{- if mod (get .flags "tensor-parallel" | int) $hosts }}
{{- fail "flags.tensor-parallel: must be a multiple of leaderWorkerSet.hosts" }}
{{- end }}
{{- if .spool.enabled }}
{{- fail "spool.enabled: uploads do not reach the other hosts of a leaderWorkerSet; use newWeights.volume" }}
{{- end }}
{{- end }}

{{- define "lockstep.checkFlags" }}
{{- $setBy := dict }}
{{- range .leaderWorkerSet.enabled | ternary (list "hosts" "host-index" "leader" "link-key-file") list }}
{{- $_ := set $setBy . "leaderWorkerSet" }}
{{- end }}
{{- range .kvEvents.enabled | ternary (list "kv-events-endpoint" "kv-events-replay-endpoint" "kv-events-topic") list }}
{{- $_ := set $setBy . "kvEvents" }}
{{- end }}
{{- if or .callers.default .callers.named .callers.configMap }}
{{- $_ := set $setBy "callers-file" "callers" }}
{{- end }}
{{- if .callers.header }}
{{- $_ := set $setBy "caller-header" "callers.header" }}
{{- end }}
{{- range $flag, $_ := .flags }}
{{- with get $setBy $flag }}
{{- fail (printf "flags.%s: %s sets it" $flag .) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "lockstep.checkPorts" }}
{{- $ports := list (list "listen.grpcPort" .listen.grpcPort) (list "listen.httpPort" .listen.httpPort) }}
{{- if .leaderWorkerSet.enabled }}
{{- $ports = append $ports (list "leaderWorkerSet.linkPort" .leaderWorkerSet.linkPort) }}
{{- end }}
{{- if .kvEvents.enabled }}
{{- $ports = concat $ports (list (list "kvEvents.port" .kvEvents.port) (list "kvEvents.replayPort" .kvEvents.replayPort)) }}
{{- end }}
{{- $taken := dict }}
{{- range $port := $ports }}
{{- $number := last $port | int | toString }}
{{- with get $taken $number }}
{{- fail (printf "%s: is the same as %s" (first $port) .) }}
{{- end }}
{{- $_ := set $taken $number (first $port) }}
{{- end }}
{{- end }}
