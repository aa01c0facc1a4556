{{- include "lockstep.defaults" . }}
{{- with .Values }}
{{- if or .newWeights.volume .spool.enabled }}
# A pod that cannot load its weights again is unready, and only a call for new weights may mend it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lockstep.name" $ | trunc 58 | trimSuffix "-" }}-pods
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "lockstep.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "lockstep.selector" $ | nindent 4 }}
  # Under other names than in the main Service, or the ServiceMonitor would scrape each pod twice.
  ports:
    - {name: grpc-admin, port: {{ int .listen.grpcPort }}, targetPort: grpc}
    - {name: http-admin, port: {{ int .listen.httpPort }}, targetPort: http}
{{- end }}
{{- end }}
