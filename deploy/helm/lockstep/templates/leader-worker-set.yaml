{{- include "lockstep.defaults" . }}
{{- with .Values }}
{{- if .leaderWorkerSet.enabled }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "lockstep.groupName" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "lockstep.labels" $ | nindent 4 }}
  annotations: {{ toJson .leaderWorkerSet.annotations }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson .rollingUpdate }}
  # The leader is not ready until the others have joined.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ int .leaderWorkerSet.hosts }}
    # The router holds its streams while a host comes back. Recreating the group would cut them.
    restartPolicy: None
    leaderTemplate:
      {{- include "lockstep.pod" (dict "root" $ "hasRouter" true) | nindent 6 }}
    workerTemplate:
      {{- include "lockstep.pod" (dict "root" $ "hasRouter" false) | nindent 6 }}
{{- end }}
{{- end }}
