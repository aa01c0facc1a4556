{{- include "lockstep.defaults" . }}
{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  selector:
    {{- if .Values.leaderWorkerSet.enabled }}
    # A group stops when any of its pods is evicted.
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}}
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [lockstep, lockstep-workers]}]
    {{- else }}
    matchLabels:
      {{- include "lockstep.selector" . | nindent 6 }}
    {{- end }}
{{- end }}
