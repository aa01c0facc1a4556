{{- include "lockstep.defaults" . }}
{{- include "lockstep.checks" . }}
{{- with .Values }}
{{- if not .leaderWorkerSet.enabled }}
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
    {{- include "lockstep.pod" (dict "root" $ "hasRouter" true) | nindent 4 }}
{{- end }}
{{- end }}
