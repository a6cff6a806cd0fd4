apiVersion: v1
kind: Pod
metadata:
  {{- include "stoker.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation # kept, so that --logs works
spec:
  {{- include "stoker.pod" (list . .Values.operator (include "stoker.labels" (list . "test"))) | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: test
      {{- include "stoker.container" (list . .Values.image) | nindent 6 }}
      command: [python3, -c, {{ .Files.Get "files/check.py" | toJson }}]
      args: [{{ printf "http://%s:%d" (include "stoker.name" .) (int .Values.router.service.port) | quote }}]
      env:
        {{- include "stoker.secretEnv" (list . "CLIENT_KEY" "client-key") | nindent 8 }}
