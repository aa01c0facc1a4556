{{- include "lockstep.defaults" . }}
{{- with .Values.callers }}
{{- if or .default .named }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lockstep.metadata" $ | nindent 2 }}
data:
  callers.json: {{ dict "default" (.default | default dict) "callers" (.named | default dict) | toJson | toJson }}
{{- end }}
{{- end }}
