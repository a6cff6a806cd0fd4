{{/*
(list TARGET PATCH): changes TARGET as kubectl's strategic merge patch would.
Maps are merged, and null or `$patch: delete` removes a field. A list is replaced, unless its
entries have a key below: then each entry is merged into the one with the same key, or added.
*/}}
{{- define "stoker.merge" -}}
{{- $target := index . 0 }}
{{- $keys := dict
  "containers" "name" "initContainers" "name" "env" "name" "volumes" "name"
  "volumeMounts" "mountPath" "ports" "containerPort" "imagePullSecrets" "name"
  "resourceClaims" "name" "readinessGates" "conditionType" "hostAliases" "ip" }}
{{- range $field, $value := index . 1 | default dict }}
  {{- $old := get $target $field }}
  {{- if kindIs "invalid" $value }}
    {{- $_ := unset $target $field }}
  {{- else if kindIs "map" $value }}
    {{- $directive := get $value "$patch" }}
    {{- if eq $directive "delete" }}
      {{- $_ := unset $target $field }}
    {{- else }}
      {{- $merged := and (kindIs "map" $old) (ne $directive "replace") | ternary $old dict }}
      {{- include "stoker.merge" (list $merged (omit $value "$patch")) }}
      {{- $_ := set $target $field $merged }}
    {{- end }}
  {{- else if and (kindIs "slice" $value) (hasKey $keys $field) }}
    {{- range $value }}
      {{- include "stoker.mergeEntry" (list $target $field (get $keys $field) .) }}
    {{- end }}
  {{- else }}
    {{- $_ := set $target $field (deepCopy $value) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (list TARGET FIELD KEY ENTRY): puts ENTRY into the list TARGET.FIELD. */}}
{{- define "stoker.mergeEntry" -}}
{{- $target := index . 0 }}
{{- $field := index . 1 }}
{{- $key := index . 2 }}
{{- $entry := index . 3 }}
{{- $id := get $entry $key | required (printf "an entry of %s has no %s" $field $key) | toString }}
{{- $directive := get $entry "$patch" }}
{{- /* A variable or a volume has one source, so half of the old one must not stay. */}}
{{- $replaces := or (eq $directive "replace") (has $field (list "env" "volumes" "volumeMounts")) }}
{{- /* $(NAME) is only expanded after NAME's own entry, so such a variable goes last. */}}
{{- $goesLast := contains "$(" (toString (get $entry "value")) }}
{{- $entries := list }}
{{- $merged := dict }}
{{- $isPlaced := eq $directive "delete" }}
{{- range get $target $field | default list }}
  {{- if ne (toString (get . $key)) $id }}
    {{- $entries = append $entries . }}
  {{- else if not (or $isPlaced $goesLast) }}
    {{- $merged = ternary dict . $replaces }}
    {{- $entries = append $entries $merged }}
    {{- $isPlaced = true }}
  {{- end }}
{{- end }}
{{- include "stoker.merge" (list $merged (omit $entry "$patch")) }}
{{- $_ := set $target $field (ternary $entries (append $entries $merged) $isPlaced) }}
{{- end }}
