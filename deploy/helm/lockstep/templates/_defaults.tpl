{{/*
`helm upgrade --reuse-values` puts the old chart's defaults in place of values.yaml. So each value that has been added
since 0.1.0 is repeated here, unless it is empty by default, and a template that reads one includes this first.
*/}}
{{- define "lockstep.addedValues" }}
spool: {enabled: false, sizeMiB: 32768}
leaderWorkerSet: {enabled: false, hosts: 2, linkPort: 50052, annotations: {}}
callers: {}
kvEvents: {enabled: false, port: 5557, replayPort: 5558}
inferencePool:
  enabled: false
  endpointPicker: {port: 9002, failureMode: FailOpen}
  route: {paths: [/v1], timeout: 0s}
autoscaling: {keda: {trigger: {}}}
{{- end }}

{{- define "lockstep.defaults" }}
{{- include "lockstep.fillIn" (list .Values (include "lockstep.addedValues" . | fromYaml)) }}
{{- end }}

{{/* Takes values and their defaults. Unlike `merge`, it keeps a 0 or a "" that was given. */}}
{{- define "lockstep.fillIn" }}
{{- $values := first . }}
{{- range $name, $default := last . }}
{{- if not (hasKey $values $name) }}
{{- $_ := set $values $name $default }}
{{- else if kindIs "map" $default }}
{{- include "lockstep.fillIn" (list (get $values $name) $default) }}
{{- end }}
{{- end }}
{{- end }}
