{{- include "lockstep.defaults" . }}
{{- with .Values.autoscaling }}
{{- /* The queue is empty whenever there are enough replicas, so it alone cannot tell how many to keep. */}}
{{- $targets := list (list "lockstep_waiting_requests" .waitingRequestsPerReplica) (list "lockstep_open_requests" .openRequestsPerReplica) }}
{{- if and .enabled .keda.prometheusUrl }}
{{- $keda := .keda }}
{{- $labels := .keda.labels | default (printf "namespace=%q,service=%q" $.Release.Namespace (include "lockstep.name" $)) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "lockstep.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {{ include "lockstep.scaleTarget" $ }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  triggers:
    {{- range $targets }}
    {{- /* Without ignoreNullValues=false, a broken scrape would count as no load, and shrink the fleet. */}}
    {{- $metadata := dict "serverAddress" $keda.prometheusUrl "query" (printf "sum(%s{%s})" (first .) $labels) "threshold" (last . | int | toString) "ignoreNullValues" "false" }}
    - {{ merge (dict "type" "prometheus" "metricType" "AverageValue" "metadata" $metadata) $keda.trigger | toJson }}
    {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "lockstep.name" $ | trunc 58 | trimSuffix "-" }}-keda
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
{{- else if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "lockstep.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {{ include "lockstep.scaleTarget" $ }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    {{- range $targets }}
    - type: Pods
      pods:
        metric: {name: {{ first . }}}
        target: {type: AverageValue, averageValue: "{{ last . | int }}"}
    {{- end }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
{{- end }}
{{- end }}
