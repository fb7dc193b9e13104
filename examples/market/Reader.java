// Averages the prices of feed.cpp, through the C library. With JDK 22 or later:
//
//     java --enable-native-access=ALL-UNNAMED Reader.java PREFIX/lib/libringshard.so

import static java.lang.foreign.ValueLayout.*;

import java.lang.foreign.*;
import java.lang.invoke.MethodHandle;
import java.nio.file.Path;

public class Reader {
    static final int RS_OK = 0, RS_CLOSED = 4, RS_BROADCAST = 2, RS_U8 = 0x72530001, RS_U64 = 0x72530007, RS_F64 = 0x7253000a;
    static final long RS_FOREVER = -1;
    static final Arena ARENA = Arena.global();
    static SymbolLookup library;

    static MethodHandle function(String name, FunctionDescriptor signature) {
        return Linker.nativeLinker().downcallHandle(library.find(name).orElseThrow(), signature);
    }

    /** An rs_type. */
    static MemorySegment type(String name, int id, int size, int align, MemorySegment fields) {
        MemorySegment type = ARENA.allocate(48, 8);
        type.set(ADDRESS, 0, ARENA.allocateFrom(name));
        type.set(ADDRESS, 8, fields);
        MemorySegment.copy(new int[] {(int) fields.byteSize() / 24, id, size, align}, 0, type, JAVA_INT, 16, 4);
        return type;
    }

    /** Fills in an rs_field. */
    static void field(MemorySegment fields, int index, String name, MemorySegment type, int count) {
        fields.set(ADDRESS, 24 * index, ARENA.allocateFrom(name));
        fields.set(ADDRESS, 24 * index + 8, type);
        fields.set(JAVA_INT, 24 * index + 16, count);
    }

    static void check(int status) throws Throwable {
        if (status == RS_OK) return;
        var error = (MemorySegment) function("rs_last_error", FunctionDescriptor.of(ADDRESS)).invokeExact();
        throw new IllegalStateException(error.reinterpret(8).get(ADDRESS, 0).reinterpret(Integer.MAX_VALUE).getString(0));
    }

    public static void main(String[] arguments) throws Throwable {
        library = SymbolLookup.libraryLookup(Path.of(arguments[0]), ARENA);
        var open = function("rs_receiver_open", FunctionDescriptor.of(JAVA_INT, JAVA_INT, ADDRESS, ADDRESS, ADDRESS));
        var recv = function("rs_recv", FunctionDescriptor.of(JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS));
        var close = function("rs_receiver_close", FunctionDescriptor.ofVoid(ADDRESS));

        MemorySegment fields = ARENA.allocate(3 * 24, 8), out = ARENA.allocate(ADDRESS), message = ARENA.allocate(24, 8);
        field(fields, 0, "id", type("u64", RS_U64, 8, 8, MemorySegment.NULL), 0);
        field(fields, 1, "price", type("f64", RS_F64, 8, 8, MemorySegment.NULL), 0);
        field(fields, 2, "symbol", type("char", RS_U8, 1, 1, MemorySegment.NULL), 8);
        MemorySegment tick = type("Tick", 1, 24, 8, fields);

        check((int) open.invokeExact(RS_BROADCAST, ARENA.allocateFrom("market"), MemorySegment.NULL, out));
        MemorySegment receiver = out.get(ADDRESS, 0);
        try {
            double sum = 0;
            int count = 0, status;
            for (; (status = (int) recv.invokeExact(receiver, tick, RS_FOREVER, message)) != RS_CLOSED; count++) {
                check(status);
                sum += message.get(ADDRESS, 0).reinterpret(24).get(JAVA_DOUBLE, 8);
            }
            System.out.println("mean " + sum / count);
        } finally {
            close.invokeExact(receiver);
        }
    }
}
