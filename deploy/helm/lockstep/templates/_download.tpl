{{/* An init container for each name that comes from the hub. */}}
{{- define "lockstep.downloads" }}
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
{{- $env := list (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
{{- with .model.hubTokenSecret }}
{{- $env = append $env (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end }}
{{- range $name, $args := $downloads }}
- name: download-{{ $name }}
  {{- include "lockstep.container" (dict "root" $ "env" $env "user" $.Values.model.downloadUser) | nindent 2 }}
  args: {{ toJson $args }}
  resources: {{ include "lockstep.resources" $.Values.router }}
  volumeMounts:
    - {name: models, mountPath: /models}
{{- end }}
{{- end }}
{{- end }}
