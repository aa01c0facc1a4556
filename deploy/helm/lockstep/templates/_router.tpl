{{- define "lockstep.router" }}
{{- /* NVIDIA's images ask for every GPU of the node, even in a container that was given none. */}}
{{- $env := list (dict "name" "HF_HUB_OFFLINE" "value" "1") (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
{{- with .Values }}
{{- if .kvEvents.enabled }}
{{- $env = append $env (dict "name" "POD_IP" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
{{- end }}
- name: router
  {{- include "lockstep.container" (dict "root" $ "env" $env) | nindent 2 }}
  args:
    - serve
    - --part=router
    {{- include "lockstep.flags" $ | nindent 4 }}
    {{- include "lockstep.routerFlags" $ | nindent 4 }}
  ports:
    - {name: grpc, containerPort: {{ int .listen.grpcPort }}}
    - {name: http, containerPort: {{ int .listen.httpPort }}}
    {{- if .leaderWorkerSet.enabled }}
    - {name: link, containerPort: {{ int .leaderWorkerSet.linkPort }}}
    {{- end }}
    {{- if .kvEvents.enabled }}
    - {name: kv-events, containerPort: {{ int .kvEvents.port }}}
    {{- with .kvEvents.replayPort }}
    - {name: kv-replay, containerPort: {{ int . }}}
    {{- end }}
    {{- end }}
  # Health fails while the workers load or restart, and the router then holds streams that will go on.
  # It fails too while the workers cannot load their weights again. A new router would then serve other
  # weights, or not start, and so could not be rescued. So only readiness asks for health.
  startupProbe:
    {{- include "lockstep.httpProbe" (list $ "/metrics") | nindent 4 }}
    periodSeconds: 2
    failureThreshold: 60
  livenessProbe:
    {{- include "lockstep.httpProbe" (list $ "/metrics") | nindent 4 }}
    periodSeconds: 10
    failureThreshold: 6
    terminationGracePeriodSeconds: 5
  readinessProbe:
    {{- if .tls.secret }}
    {{- include "lockstep.httpProbe" (list $ "/health") | nindent 4 }}
    {{- else }}
    grpc: {port: {{ int .listen.grpcPort }}}
    timeoutSeconds: 5
    {{- end }}
    periodSeconds: 2
    failureThreshold: 2
  {{- include "lockstep.drainDelay" $ | nindent 2 }}
  resources: {{ include "lockstep.resources" .router }}
  volumeMounts:
    {{- include "lockstep.mounts" $ | nindent 4 }}
    {{- if .spool.enabled }}
    - {name: spool, mountPath: /spool}
    {{- end }}
    {{- /* Whole volumes, since the kubelet does not update what is mounted by subPath. */}}
    {{- range $name, $_ := include "lockstep.routerFiles" $ | fromYaml }}
    - {name: {{ $name }}, mountPath: /etc/lockstep/{{ $name }}, readOnly: true}
    {{- end }}
{{- end }}
{{- end }}

{{/* The flags that only the router's part gets. */}}
{{- define "lockstep.routerFlags" -}}
{{- with .Values -}}
- "--grpc-listen={{ .listen.host }}:{{ int .listen.grpcPort }}"
- "--http-listen={{ .listen.host }}:{{ int .listen.httpPort }}"
- --drain-seconds={{ int .drain.seconds }}
{{- if .spool.enabled }}
{{- /* The kubelet evicts a pod whose emptyDir passes its limit, so the router must refuse first. */}}
- --max-spool-mib={{ div (mul (int .spool.sizeMiB) 99) 100 }}
{{- end }}
{{- if .apiKeysSecret }}
- --api-key-file=/etc/lockstep/api-keys/keys
{{- end }}
{{- if .newWeights.adminKeysSecret }}
- --admin-key-file=/etc/lockstep/admin-keys/keys
{{- end }}
{{- if .tls.secret }}
- --tls-cert=/etc/lockstep/tls/tls.crt
- --tls-key=/etc/lockstep/tls/tls.key
{{- end }}
{{- if .tls.clientCaSecret }}
- --tls-client-ca=/etc/lockstep/client-ca/ca.crt
{{- end }}
{{- if or .callers.default .callers.named .callers.configMap }}
- --callers-file=/etc/lockstep/callers/callers.json
{{- end }}
{{- with .callers.header }}
- {{ printf "--caller-header=%s" . | quote }}
{{- end }}
{{- with .router.memoryMiB }}
{{- /* The rest is for parsing and tokenizing, which no budget counts. 8192 gives the flags' own defaults. */}}
{{- if not (hasKey $.Values.flags "max-open-mib") }}
- --max-open-mib={{ div (int .) 2 }}
{{- end }}
{{- if not (hasKey $.Values.flags "max-arriving-mib") }}
- --max-arriving-mib={{ max 80 (div (int .) 16) }}
{{- end }}
{{- end }}
{{- if .kvEvents.enabled }}
- --kv-events-endpoint=tcp://*:{{ int .kvEvents.port }}
{{- with .kvEvents.replayPort }}
- --kv-events-replay-endpoint=tcp://*:{{ int . }}
{{- end }}
{{- $model := get .flags "model-name" | default .model.name | toString }}
- {{ printf "--kv-events-topic=kv@$(POD_IP):%d@%s" (int .listen.httpPort) $model | quote }}
{{- end }}
{{- end }}
{{- end }}
