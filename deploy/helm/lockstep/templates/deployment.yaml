{{- include "lockstep.checks" . }}
{{- $secrets := include "lockstep.secrets" . | fromYaml }}
{{- $offline := dict "name" "HF_HUB_OFFLINE" "value" "1" }}
{{- /* NVIDIA's images ask for every GPU of the node, even in a container that was given none. */}}
{{- $noGpu := dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void" }}
{{- $hasGpus := gt (int .Values.workers.gpus) 0 }}
{{- $workersEnv := ternary (list $offline) (list $offline $noGpu) $hasGpus }}
{{- /* NCCL's other way to share memory needs CAP_SYS_NICE, which no container here has. */}}
{{- if gt (int .Values.workers.gpus) 1 }}
{{- $workersEnv = append $workersEnv (dict "name" "NCCL_CUMEM_HOST_ENABLE" "value" "0") }}
{{- end }}
{{- with .Values }}
{{- $downloads := dict }}
{{- if and .model.download (not (hasPrefix "/" .model.name)) }}
{{- $_ := set $downloads "model" (list "pull" .model.name) }}
{{- with (.flags | default dict).revision }}
{{- $_ := set $downloads "model" (append $downloads.model (printf "--revision=%s" (kindIs "string" . | ternary . (toJson .)))) }}
{{- end }}
{{- end }}
{{- if and .model.download (not (regexMatch "^(/.*|auto|none|ngram|self)$" .model.draft)) }}
{{- $_ := set $downloads "draft" (list "pull" "--draft" .model.draft) }}
{{- end }}
{{- range $index, $path := values (.adapters | default dict) | uniq | sortAlpha }}
{{- if and $.Values.model.download (not (hasPrefix "/" $path)) }}
{{- $_ := set $downloads (printf "adapter-%d" $index) (list "pull" $path) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lockstep.metadata" $ | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .rollingUpdate }}
  selector:
    matchLabels:
      {{- include "lockstep.selector" $ | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "lockstep.labels" $ | fromYaml) .pod.labels | toJson }}
      annotations: {{ merge (dict) .pod.annotations (dict "kubectl.kubernetes.io/default-container" "router") | toJson }}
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

      {{- if $downloads }}
      {{- $arguments := list $ $noGpu }}
      {{- with .model.hubTokenSecret }}
      {{- $arguments = append $arguments (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
      {{- end }}
      initContainers:
        {{- range $name, $args := $downloads }}
        - name: download-{{ $name }}
          {{- include "lockstep.container" $arguments | nindent 10 }}
          args: {{ toJson $args }}
          resources: {{ toJson $.Values.router.resources }}
          volumeMounts:
            - {name: models, mountPath: /models}
        {{- end }}
      {{- end }}

      containers:
        - name: router
          {{- include "lockstep.container" (list $ $offline $noGpu) | nindent 10 }}
          args:
            - serve
            - --part=router
            {{- include "lockstep.flags" $ | nindent 12 }}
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
          ports:
            - {name: grpc, containerPort: {{ int .listen.grpcPort }}}
            - {name: http, containerPort: {{ int .listen.httpPort }}}
          # Health fails while the workers load or restart, and the router then holds streams that will go on.
          # It fails too while the workers cannot load their weights again. A new router would then serve other
          # weights, or not start, and so could not be rescued. So only readiness asks for health.
          startupProbe:
            {{- include "lockstep.httpProbe" (list $ "/metrics") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            {{- include "lockstep.httpProbe" (list $ "/metrics") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 5
          readinessProbe:
            {{- if .tls.secret }}
            {{- include "lockstep.httpProbe" (list $ "/health") | nindent 12 }}
            {{- else }}
            grpc: {port: {{ int .listen.grpcPort }}}
            timeoutSeconds: 5
            {{- end }}
            periodSeconds: 2
            failureThreshold: 2
          {{- if .drain.delaySeconds }}
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ int .drain.delaySeconds }}"]}
          {{- end }}
          resources: {{ toJson .router.resources }}
          volumeMounts:
            {{- include "lockstep.mounts" $ | nindent 12 }}
            {{- if .spool.enabled }}
            - {name: spool, mountPath: /spool}
            {{- end }}
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/lockstep/{{ $name }}, readOnly: true}
            {{- end }}

        # All ranks are in one container: NCCL must see each rank's GPU from every other, and a lost group must
        # restart at once and together. Their supervisor finds frozen ranks, so they need no probe.
        - name: workers
          {{- include "lockstep.container" (prepend $workersEnv $) | nindent 10 }}
          args:
            - serve
            - --part=workers
            {{- include "lockstep.flags" $ | nindent 12 }}
          {{- $gpus := ternary (dict "limits" (dict .workers.gpuResource .workers.gpus)) (dict) $hasGpus }}
          resources: {{ merge $gpus .workers.resources | toJson }}
          volumeMounts:
            {{- include "lockstep.mounts" $ | nindent 12 }}
            {{- if .spool.enabled }}
            - {name: spool, mountPath: /spool, readOnly: true}
            {{- end }}
            - {name: shared-memory, mountPath: /dev/shm}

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
        {{- range $name, $secret := $secrets }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}
        {{- end }}
{{- end }}
