-- Takes the lock and makes the fence of each key that has no entry, lock or fence. The others are left
-- to claim.lua. Returns a character for each key: 1 if it was taken, otherwise 0.
-- The keys are all the entries, then their locks, then their fences.
local token, new_fence, lock_ms, fence_ms = unpack(ARGV)
local count, taken = #KEYS / 3, {}
local all_are_free = redis.call('EXISTS', unpack(KEYS)) == 0
for i = 1, count do
  local lock, fence = KEYS[count + i], KEYS[2 * count + i]
  taken[i] = '0'
  if all_are_free or redis.call('EXISTS', KEYS[i], lock, fence) == 0 then
    redis.call('SET', lock, token, 'PX', lock_ms)
    redis.call('SET', fence, new_fence, 'PX', fence_ms)
    taken[i] = '1'
  end
end
return {table.concat(taken)}
