import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;

/** Runs a Flink SQL script in this process. Arguments: the script, then settings as KEY=VALUE. */
public class RunScript {
    public static void main(String[] arguments) throws Exception {
        Configuration settings = new Configuration();
        for (String key : new String[] {"rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host"}) {
            settings.setString(key, "127.0.0.1");
        }
        for (int index = 1; index < arguments.length; index++) {
            String[] pair = arguments[index].split("=", 2);
            settings.setString(pair[0], pair[1]);
        }
        TableEnvironment flink = TableEnvironment.create(settings);
        for (String statement : Files.readString(Path.of(arguments[0])).split(";\n")) {
            flink.executeSql(statement).await();
        }
        System.exit(0);
    }
}
