-- Takes the builder's lock, and notes the start in the journal so that its loss is noticed. Returns 0 if it is busy,
-- or {index of that note, ms for which the journal surely has every addition, the former header}.
-- KEYS: bitmap, journal, builder, staging
-- ARGV: token, lock_ms, outdated_ms
-- GETS: run_id
-- USES: filters/_filter, filters/_filter_writes
local former = read_header(bitmap)
local is_whole = former and former.run_id == run_id
-- Another process has finished a build since the caller looked.
if is_whole and outdated_ms ~= 'any' and former.built_ms ~= tonumber(outdated_ms) then return 0 end
if not call('SET', builder, token .. run_id, 'NX', 'PX', lock_ms) then
  local holder = tostring(redis.pcall('GET', builder))
  -- A pause after a failed source holds up only the builds that nobody asked for.
  if holder:sub(17) == run_id or (holder == 'paused' and outdated_ms ~= 'any') then return 0 end
  call('SET', builder, token .. run_id, 'PX', lock_ms)
end
call('UNLINK', staging)

local now = now_ms()
local is_readable, since = pcall(oldest_ms, journal)
if not is_readable then call('UNLINK', journal) end
if not is_readable or (former and not is_whole) then
  since = now -- a replica or a snapshot lacks the last additions
elseif is_whole and since <= former.built_ms then
  since = 0 -- it has lost nothing since the last build
end
append(journal, now, token:sub(2)) -- too short for a digest
trim(journal, now, 500)
return {call('LLEN', journal) - 1, math.max(0, now - since), former and former.raw or ''}
