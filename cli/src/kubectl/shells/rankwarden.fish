# Completes rankwarden in fish: rankwarden completion fish | source
function __rankwarden_complete
    set -l words (commandline -opc)
    set -l last (commandline -ct)
    set -l program $words[1]
    set -e words[1]
    set -l lines ($program __complete $words "$last" 2>/dev/null)
    set -l flag (string match -r -- '^--[^=]*=' "$last")
    if test "$lines[-1]" = :0
        set lines (__fish_complete_path (string replace -r -- '^--[^=]*=' '' "$last"))
    else
        set -e lines[-1]
    end
    for line in $lines
        printf '%s%s\n' "$flag" $line
    end
end
complete -c rankwarden -f -a '(__rankwarden_complete)'
