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
{{- if eq (int .listen.grpcPort) (int .listen.httpPort) }}
{{- fail "listen.httpPort: is the same as grpcPort" }}
{{- end }}
{{- end }}
{{- end }}
