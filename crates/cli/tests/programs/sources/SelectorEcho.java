import java.io.EOFException;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;

/** The echo program on non-blocking channels and a selector, serving one connection at a time. */
class SelectorEcho extends Echo {
    private SocketChannel channel;
    private SelectionKey key;

    public static void main(String[] args) throws IOException {
        new SelectorEcho().run(args);
    }

    @Override
    void serve(InetSocketAddress address) throws IOException {
        var listener = ServerSocketChannel.open().bind(address);
        var buffer = ByteBuffer.allocateDirect(1 << 16);
        while (true) {
            adopt(listener.accept());
            while (receive(buffer.clear()) >= 0) {
                send(buffer.flip());
            }
            key.selector().close();
            channel.close();
        }
    }

    @Override
    void connect(InetSocketAddress address) throws IOException {
        adopt(SocketChannel.open(address));
    }

    @Override
    byte[] exchange(byte[] piece) throws IOException {
        send(ByteBuffer.wrap(piece));
        var reply = ByteBuffer.allocate(piece.length);
        while (reply.hasRemaining()) {
            if (receive(reply) < 0) {
                throw new EOFException();
            }
        }
        return reply.array();
    }

    private void adopt(SocketChannel connected) throws IOException {
        channel = connected;
        key = channel.configureBlocking(false).register(Selector.open(), 0);
    }

    private void await(int operation) throws IOException {
        key.interestOps(operation).selector().select(ready -> {});
    }

    private int receive(ByteBuffer buffer) throws IOException {
        await(SelectionKey.OP_READ);
        return channel.read(buffer);
    }

    private void send(ByteBuffer buffer) throws IOException {
        while (buffer.hasRemaining()) {
            await(SelectionKey.OP_WRITE);
            channel.write(buffer);
        }
    }
}
