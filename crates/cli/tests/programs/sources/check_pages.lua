-- For wrk: compares every answer with the files "old" and "new" in the current folder.
-- Prints a file's name when it has come back as often as the argument says, and "wrong" for the first other answer.

local names, counts, enough = {}, {}, nil

function init(args)
  enough = tonumber(args[1])
  for _, name in ipairs({ "old", "new" }) do
    names[assert(io.open(name)):read("*a")] = name
  end
end

function response(status, _, body)
  local name = status == 200 and names[body] or "wrong"
  counts[name] = (counts[name] or 0) + 1
  if counts[name] == (name == "wrong" and 1 or enough) then
    io.write("verdict: " .. name .. "\n")
    io.flush()
  end
end
