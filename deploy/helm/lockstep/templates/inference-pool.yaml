{{- include "lockstep.defaults" . }}
{{- with .Values.inferencePool }}
{{- if .enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "lockstep.metadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "lockstep.selector" $ | nindent 6 }}
  targetPorts:
    - number: {{ int $.Values.listen.httpPort }}
  endpointPickerRef:
    name: {{ quote .endpointPicker.service }}
    port: {number: {{ int .endpointPicker.port }}}
    failureMode: {{ .endpointPicker.failureMode }}
{{- if .route.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "lockstep.metadata" $ | nindent 2 }}
spec:
  parentRefs: {{ toJson .route.parentRefs }}
  {{- with .route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .route.paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "lockstep.name" $ }}}
      {{- with .route.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
