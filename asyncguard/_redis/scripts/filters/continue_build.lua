-- One step of a build. Returns -1 if the lock, the journal or the staging key was lost.
--   renew:   keeps them alive
--   upload:  writes data at the offset `at` of the staging key
--   install: replays the journal from index `at`, and returns the next; at its end renames, and returns 0
--   abort:   releases the lock, or keeps it as a pause of `at` milliseconds
-- KEYS: bitmap, journal, builder, staging
-- ARGV: token, lock_ms, start_index, step, at, data
-- GETS: run_id
-- USES: filters/_filter, filters/_filter_writes
if call('GET', builder) ~= token .. run_id then return -1 end
if step == 'abort' then
  call('UNLINK', builder, staging)
  if at ~= '0' then call('SET', builder, 'paused', 'PX', at) end
  return 0
end
if (call('LINDEX', journal, start_index) or ''):sub(9) ~= token:sub(2) then return -1 end
at = tonumber(at)
if step == 'upload' then
  -- Before the writes below, after which a full server would take it.
  if call('STRLEN', staging) ~= at then return -1 end
  call('APPEND', staging, data)
end
call('PEXPIRE', builder, lock_ms)
call('PEXPIRE', staging, lock_ms)
call('PEXPIRE', journal, JOURNAL_TTL)
if step ~= 'install' then return 0 end

local header = read_header(staging)
if not header or header.run_id:sub(1, #token) ~= token then return -1 end
local length, commands = call('LLEN', journal), 0
while at < length do
  for _, item in ipairs(call('LRANGE', journal, at, at + 15)) do
    if commands > 1500 then return at end
    set_members(staging, header, item, 9)
    commands, at = commands + 1 + #item / 16 * header.hashes, at + 1
  end
end
call('SETRANGE', staging, BUILT_BYTE, struct.pack('>I8', now_ms()) .. run_id)
call('UNLINK', bitmap, builder)
call('RENAME', staging, bitmap)
call('PERSIST', bitmap)
return 0
