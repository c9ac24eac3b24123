listen_to exec dcgmi discovery --host "$host:$port" -l

# Its status is 0 with no GPU, and later lines count switches and CPUs in the same words.
count=$'(^|\n)([0-9]+) GPUs? found'
if [[ $said =~ $count ]]; then
  if [[ ${BASH_REMATCH[2]} == 0 ]]; then fail 'the hostengine lists no GPU'; fi
  pass 'the hostengine lists a GPU'
fi

# dcgmi says the same of a refusal and of a connection that is only slow.
if [[ $late || $said == *'unable to establish a connection'* ]]; then
  listen_to connect
  fail_if_refused
  if [[ $late ]]; then fail "port $port takes no connection"; fi
fi
pass 'no clear answer from the hostengine'
