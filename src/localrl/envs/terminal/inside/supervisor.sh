# The first process of a container: a bash that reads calls of these functions from its input, and ends when that
# closes. Each part of a reply ends with a mark that is new for the call, so that no output can pass for it.

[ $$ = 1 ] || { echo "The container shares its processes with another system." >&2; exit 1; }
for localrl_program in sh cat dirname find grep head mkdir rm rmdir stat tar touch xargs; do
  type -P $localrl_program >/dev/null || { echo "The image has no $localrl_program." >&2; exit 1; }
done
trap : HUP INT QUIT TERM
exec 2>/dev/null

# MARK PATH...: prints the user, the group and the paths that exist.
localrl_greet() {
  printf '%s\n' "$EUID" "${GROUPS[0]}"
  for localrl_path in "${@:2}"; do [ -e "$localrl_path" ] && printf '%s\n' "$localrl_path"; done
  printf %s "$1"
}

# MARK INPUT COMMAND...: prints the output and the status. Meanwhile a line of input, or its end, stops the command.
localrl_run() {
  ((${#localrl_decoys[@]})) && touch -c -d @1 "${localrl_decoys[@]}"
  localrl_armed=$((!$?))
  { while read -r; do kill -9 -1; done; kill -9 -1; } <&0 &
  printf %b "$2" | (localrl_enter && exec "${@:3}") 2>&1
  localrl_status=$?
  kill -9 -1
  wait
  for ((localrl_try = 0; localrl_try < 100000; localrl_try++)); do kill -9 -1 || break; done
  printf %s "$1" "$localrl_status" "$1"
}

# MARK MOST DEPTH: prints the decoys' times, and up to MOST lines on the work folder.
localrl_report() {
  ((localrl_armed)) && stat -c '%X %Y %n' "${localrl_decoys[@]}"
  printf %s "$1"
  [ -d "$localrl_workdir" ] || mkdir -p "$localrl_workdir"
  (($2)) && (
    cd "$localrl_workdir" &&
      find . -xdev -maxdepth "$3" -name __pycache__ -prune -o -exec stat -c '%f %s %z %i %n' {} + | head -n "$2"
  ) </dev/null
  printf %s "$1"
}
