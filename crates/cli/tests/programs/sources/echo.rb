# The echo program in Ruby, with a thread for each connection. Its command line is described in ../echo.rs.
require "socket"

role, port, source, target = ARGV

if role == "server"
  listener = TCPServer.new("127.0.0.1", port)
  loop do
    Thread.new(listener.accept) do |socket|
      loop { socket.write(socket.readpartial(1 << 16)) }
    rescue EOFError
      socket.close
    end
  end
else
  data, echoes = File.binread(source), "".b
  socket = TCPSocket.new("127.0.0.1", port)
  while echoes.size < data.size
    sent = socket.write(data.byteslice(echoes.size, 1 + echoes.size % 4099))
    echoes << socket.read(sent)
  end
  File.binwrite(target, echoes)
  puts "done"
  $stdout.flush
  $stdin.read
end
