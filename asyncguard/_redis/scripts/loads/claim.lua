-- Looks at the entry again, takes the lock, and reads or creates the fence. `Mode` in _core/store.py explains the modes.
-- A lock holds its owner's token, host and process id, followed by "+" once somebody waits for it.
-- After a load has failed, it may hold "rest", or "failed", under which everybody loads without it.
-- KEYS: entry, lock, fence
-- ARGV: token, new_fence, seen, lock_ms, fence_ms, mode
-- USES: loads/_fence
local entry_id = redis.pcall('GETRANGE', entry, '3', '18')
if type(entry_id) ~= 'string' then entry_id = '' end
if mode == 'force' then
  redis.call('SET', lock, token, 'PX', lock_ms)
elseif mode ~= 'unlocked' then
  if entry_id ~= '' and entry_id ~= seen then return {'changed'} end
  if not redis.call('SET', lock, token, 'NX', 'PX', lock_ms) then
    local holder, left = redis.call('MGET', lock)[1] or '', redis.call('PTTL', lock)
    if holder == 'rest' and mode == 'unless-resting' then return {'resting'} end
    if holder:sub(1, #token) == token then
      redis.call('PEXPIRE', lock, lock_ms)
    elseif holder == 'failed' and left >= 0 then -- left for the others who have waited
    elseif #holder < 16 or left < 0 then
      redis.call('SET', lock, token, 'PX', lock_ms)
    else
      if holder:sub(-1) ~= '+' then redis.call('APPEND', lock, '+') end
      return {'held', holder:sub(1, 16), left}
    end
  end
end

if mode ~= 'force' and redis.call('SET', fence, new_fence, 'NX', 'PX', fence_ms) then return 1 end
local guard, pin = split(redis.call('MGET', fence)[1])
local ours, settles = guard or new_fence, is_settling(guard)
local written = ours
if mode == 'force' then
  local series, begun, stored = ours:match('^(%w+):(%d+):(%d+)$')
  if not series then series, begun, stored = (settles and 's' or '') .. new_fence, 0, 0 end
  ours = series .. ':' .. (begun + 1)
  written = ours .. ':' .. stored
end
if written ~= guard then rewrite(fence, written, pin) end
if not settles then last_at_least(fence, fence_ms) end
return {'fence', ours, settles and redis.call('PTTL', fence) or -1, entry_id}
