<!-- Flink SQL in one process, and StarRocks' connector for it. -->
<ivy-module version="2.0">
  <info organisation="hydrofoil" module="flink"/>
  <dependencies defaultconf="default->default">
    <dependency org="org.apache.flink" name="flink-clients" rev="1.19.3"/>
    <dependency org="org.apache.flink" name="flink-connector-base" rev="1.19.3"/>
    <dependency org="org.apache.flink" name="flink-connector-files" rev="1.19.3"/>
    <dependency org="org.apache.flink" name="flink-json" rev="1.19.3"/>
    <dependency org="org.apache.flink" name="flink-table-api-java-bridge" rev="1.19.3"/>
    <dependency org="org.apache.flink" name="flink-table-planner-loader" rev="1.19.3" transitive="false"/>
    <dependency org="org.apache.flink" name="flink-table-runtime" rev="1.19.3"/>
    <dependency org="org.slf4j" name="slf4j-simple" rev="1.7.36"/>
    <dependency org="com.starrocks" name="flink-connector-starrocks" rev="1.2.10_flink-1.19" transitive="false"/>
  </dependencies>
</ivy-module>
