#compdef rankwarden
# Completes rankwarden in zsh, after compinit: source <(rankwarden completion zsh)
_rankwarden() {
  local line
  local -a lines candidates
  lines=("${(@f)$(${~words[1]} __complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
  compset -P 1 '--*='
  if [[ $lines[-1] == :0 ]]; then
    _files
    return
  fi
  for line in "${(@)lines[1,-2]}"; do
    line=${line//:/\\:}
    candidates+=("${line/$'\t'/:}")
  done
  _describe rankwarden candidates
}
if [[ $funcstack[1] == _rankwarden ]]; then _rankwarden; else compdef _rankwarden rankwarden; fi
