# Prints `gpu` at the first row about a GPU, `none` after a whole page without one, else nothing.
read_page() {
  local line length=0 size=0
  local gpu_row='^(DCGM|dcgm)_[[:alnum:]_]+ *\{(.*, *)?(UUID|uuid)="[^"]'
  local other_line='^( *(#.*)?|[[:alnum:]:]*_[[:alnum:]_:]* *(\{.*\})? +[^ ]+( +[0-9]+)?)$'

  connect || return
  # Under HTTP/1.0 the page does not come in chunks.
  printf 'GET /metrics HTTP/1.0\r\nHost: %s\r\n\r\n' "$host:$port" >&4
  IFS= read -r line <&4
  [[ $line == HTTP/1.?' 200'* ]] || return
  while [[ $line != $'\r' ]]; do
    IFS= read -r line <&4 || return
    if [[ ${line,,} =~ ^content-length:\ *([0-9]+) ]]; then length=${BASH_REMATCH[1]}; fi
  done

  while IFS= read -r line <&4 || [[ $line ]]; do
    if [[ $line =~ $gpu_row ]]; then echo gpu; return; fi
    [[ $line =~ $other_line ]] || return
    ((size += ${#line} + 1))
  done
  if ((size >= length)); then echo none; fi
}

read_status() {
  local line
  connect || return
  printf 'GET %s HTTP/1.0\r\nHost: %s\r\n\r\n' "${replaced_path:-/health}" "$host:$port" >&4
  IFS= read -r line <&4
  echo "$line"
}

# With MIG on for every GPU and no instance, there is nothing to export.
read_mig() {
  local modes devices
  modes=$(nvidia-smi --query-gpu=mig.mode.current --format=csv,noheader) || return
  devices=$(nvidia-smi -L) || return
  if [[ $modes =~ ^(Enabled[[:space:]]*)+$ && $devices != *'MIG '* ]]; then echo empty; fi
}

listen_to read_page
fail_if_refused
if [[ $said == $'gpu\n' ]]; then pass 'the page has a GPU'; fi
if [[ $said == $'none\n' ]]; then
  listen_to read_mig
  if [[ $said == $'empty\n' ]]; then pass 'MIG is on, and there is no instance yet'; fi
  fail 'the page has no GPU'
fi

# What the replaced probe would have found.
listen_to read_status
if [[ $late ]]; then fail 'the exporter answers no request'; fi
if [[ $replaced_path && $said == HTTP/1.?' 5'* ]]; then fail "$replaced_path gives a server error"; fi
pass 'no clear answer from the exporter'
