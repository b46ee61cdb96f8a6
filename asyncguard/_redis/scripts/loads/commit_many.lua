-- Stores each entry whose lock and fence are just as claim_many.lua left them, and removes those two. The
-- others are left to commit.lua. Returns a character for each key: 1 if it was stored, otherwise 0.
-- The keys are as in claim_many.lua. After the two tokens come all the entries, then their lives in ms.
local token, expected = ARGV[1], ARGV[2]
local count, stored, finished = #KEYS / 3, {}, {}
local held = redis.call('MGET', unpack(KEYS, count + 1))
for i = 1, count do
  stored[i] = '0'
  if held[i] == token and held[count + i] == expected then
    stored[i] = '1'
    finished[#finished + 1] = KEYS[count + i]
    finished[#finished + 1] = KEYS[2 * count + i]
  end
end
if #finished > 0 then redis.call('DEL', unpack(finished)) end
for i = 1, count do
  if stored[i] == '1' then redis.call('SET', KEYS[i], ARGV[2 + i], 'PX', ARGV[2 + count + i]) end
end
return {table.concat(stored)}
