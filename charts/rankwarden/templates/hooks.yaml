{{- /*
Helm installs crds/ once, and never upgrades or deletes them. As templates they could not be
upgraded either, since Helm refuses to adopt those that an earlier release has installed.
*/}}
{{- if .Values.hooks.upgradeCrds }}
{{- $names := list }}
{{- $differ := false }}
{{- range $path, $_ := .Files.Glob "crds/*.yaml" }}
{{- $ours := $.Files.Get $path | fromYaml }}
{{- $names = append $names $ours.metadata.name }}
{{- $live := lookup $ours.apiVersion $ours.kind "" $ours.metadata.name }}
{{- if or (not $live) (ne (include "rankwarden.crdShape" $live.spec) (include "rankwarden.crdShape" $ours.spec)) }}
{{- $differ = true }}
{{- end }}
{{- end }}
{{- if $differ }}
{{- $rule := dict "apiGroups" (list "apiextensions.k8s.io") "resources" (list "customresourcedefinitions") "resourceNames" $names "verbs" (list "get" "create" "patch") }}
{{ include "rankwarden.hook" (dict "root" . "task" "upgrade-crds" "events" "pre-install,pre-upgrade" "rules" (list $rule)) }}
{{- end }}
{{- end }}

{{- /*
After the operator is gone and not before: it cannot put a taint back, and a hook that fails leaves
no half-removed release.
*/}}
{{- if .Values.hooks.releaseNodes }}
{{- $rules := fromYamlArray `
- {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
- {apiGroups: [rankwarden.dev], resources: [nodequarantines], verbs: [list, delete]}
` }}
{{ include "rankwarden.hook" (dict "root" . "task" "release-nodes" "events" "post-delete" "rules" $rules) }}
{{- end }}
