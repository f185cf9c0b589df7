# shellcheck shell=bash
# Completes rankwarden in bash: source <(rankwarden completion bash)
_rankwarden() {
  local line=${COMP_LINE:0:COMP_POINT} words candidate kept
  # COMP_WORDS is also split at = and :, which values contain.
  read -ra words <<<"$line"
  [[ $line != *[[:space:]] ]] || words+=("")
  # Bash replaces only what follows the last colon.
  kept=${words[${#words[@]} - 1]#--*=}
  kept=${kept%"${kept##*:}"}
  [[ $COMP_WORDBREAKS == *:* ]] || kept=
  COMPREPLY=()
  while IFS=$'\t' read -r candidate _; do
    case $candidate in
      :0) compopt -o default ;;
      :*) ;;
      *) COMPREPLY+=("${candidate#"$kept"}") ;;
    esac
  done < <("${words[0]/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
}
complete -F _rankwarden rankwarden
