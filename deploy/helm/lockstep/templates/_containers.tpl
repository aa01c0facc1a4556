{{/* What every container has. Takes `root`, `env` (variables to set unless the values do) and perhaps `user`. */}}
{{- define "lockstep.container" -}}
{{- $root := .root -}}
{{- $given := dict }}
{{- range $root.Values.env }}
{{- $_ := set $given .name true }}
{{- end }}
{{- $env := list }}
{{- range prepend .env (dict "name" "HF_HUB_CACHE" "value" "/models") }}
{{- if not (hasKey $given .name) }}
{{- $env = append $env . }}
{{- end }}
{{- end -}}
image: {{ printf "%s:%s" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
command: [lockstep]
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  {{- with .user }}
  runAsUser: {{ int . }}
  {{- end }}
env:
  {{- concat $env $root.Values.env | toYaml | nindent 2 }}
{{- end }}

{{/* Takes the values of `router` or `workers`. The request is the limit, so a full node evicts other pods first. */}}
{{- define "lockstep.resources" -}}
{{- $memory := dict "memory" (printf "%dMi" (int .memoryMiB)) }}
{{- $own := ternary (dict) (dict "requests" $memory "limits" (deepCopy $memory)) (empty .memoryMiB) }}
{{- merge $own (.resources | default dict) | toJson }}
{{- end }}

{{/* The flags that the router's part and the workers' part share. */}}
{{- define "lockstep.flags" -}}
{{- with .Values -}}
- --link-dir=/run/lockstep
- {{ printf "--model=%s" .model.name | quote }}
- {{ printf "--draft=%s" .model.draft | quote }}
- --log-format={{ .logFormat }}
- --device={{ if .workers.gpus }}cuda{{ else }}cpu{{ end }}
{{- $hosts := ternary (int .leaderWorkerSet.hosts) 1 .leaderWorkerSet.enabled }}
{{- if .workers.gpus }}
- --tensor-parallel={{ mul .workers.gpus $hosts }}
{{- else if and .leaderWorkerSet.enabled (not (hasKey .flags "tensor-parallel")) }}
- --tensor-parallel={{ $hosts }}
{{- end }}
{{- if .leaderWorkerSet.enabled }}
{{- /* LeaderWorkerSet gives every container these variables. */}}
- --hosts={{ $hosts }}
- --host-index=$(LWS_WORKER_INDEX)
- --leader=$(LWS_LEADER_ADDRESS):{{ int .leaderWorkerSet.linkPort }}
- --link-key-file=/etc/lockstep/link-key/key
{{- end }}
{{- if .newWeights.volume }}
- --weights-dir=/weights
{{- end }}
{{- if .spool.enabled }}
- --spool-dir=/spool
{{- end }}
{{- range $name, $path := .adapters }}
- {{ printf "--lora-modules=%s=%s" $name $path | quote }}
{{- end }}
{{- range $name, $value := .flags }}
{{- if kindIs "string" $value }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- else if not (kindIs "bool" $value) }}
- --{{ $name }}={{ toJson $value }}
{{- else if $value }}
- --{{ $name }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* For a container whose SIGTERM starts the drain. */}}
{{- define "lockstep.drainDelay" -}}
{{- with .Values.drain.delaySeconds -}}
lifecycle:
  preStop:
    exec: {command: [sleep, "{{ int . }}"]}
{{- end }}
{{- end }}

{{- define "lockstep.mounts" -}}
- {name: link, mountPath: /run/lockstep}
- {name: models, mountPath: /models, readOnly: true}
{{- if .Values.newWeights.volume }}
- {name: weights, mountPath: /weights, readOnly: true}
{{- end }}
{{- if .Values.leaderWorkerSet.enabled }}
- {name: link-key, mountPath: /etc/lockstep/link-key, readOnly: true}
{{- end }}
{{- end }}

{{/* The volumes that only the router mounts, by their name, which is that of their folder in /etc/lockstep. */}}
{{- define "lockstep.routerFiles" -}}
{{- with .Values -}}
{{- $all := dict "api-keys" .apiKeysSecret "admin-keys" .newWeights.adminKeysSecret "tls" .tls.secret "client-ca" .tls.clientCaSecret "probe" .tls.probeSecret }}
{{- range $name, $secret := $all }}
{{- if $secret }}
{{ $name }}: {secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}
{{- end }}
{{- end }}
{{- if or .callers.default .callers.named .callers.configMap }}
callers: {configMap: {name: {{ .callers.configMap | default (include "lockstep.name" $) | quote }}}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root and a path. The kubelet does not check a server's certificate, and has none of its own. */}}
{{- define "lockstep.httpProbe" -}}
{{- $path := index . 1 -}}
{{- with (index . 0).Values -}}
{{- if .tls.clientCaSecret -}}
exec:
  command:
    - curl
    - --fail
    - --silent
    - --show-error
    - --insecure
    - --noproxy
    - "*"
    - --output
    - /dev/null
    - --cert
    - /etc/lockstep/probe/tls.crt
    - --key
    - /etc/lockstep/probe/tls.key
    - https://localhost:{{ int .listen.httpPort }}{{ $path }}
{{- else -}}
httpGet: {port: http, path: {{ $path }}, scheme: {{ if .tls.secret }}HTTPS{{ else }}HTTP{{ end }}}
{{- end }}
timeoutSeconds: 5
{{- end }}
{{- end }}
